// A repair's trials: the drop in accuracy against the share of the work that stays in the low precision.

function drawCurve(host, { curve, share, max_drop: goal }) {
  const [shares, drops] = [curve.map((trial) => trial.share), curve.map((trial) => trial.drop)];
  const margin = (largest(shares) - smallest(shares)) / 20 || 0.01;
  const x = linear(smallest(shares) - margin, largest(shares) + margin, percent);
  const y = linear(Math.min(0, ...drops), 1.15 * Math.max(goal, ...drops));
  const chosen = curve.find((trial) => trial.share === share);
  const chart = plot({ title: "Estimated drop by share", height: 220, x, y }, (frame) => {
    const point = (trial) => [frame.x(trial.share), frame.y(trial.drop)];
    return [
      across(frame, frame.y(goal), "limit"),
      tagAt(frame, frame.left, frame.y(goal) - 6, `goal ${goal}`, ""),
      line(curve.map(point)), dots(curve.map(point), 6),
      chosen && [dots([point(chosen)], 12), tagAt(frame, point(chosen)[0], point(chosen)[1] - 12, `chosen: ${chosen.label}`, "strong")],
    ];
  });
  const rows = curve.map((trial) => [trial.label, percent(trial.share), trial.drop.toFixed(4)]);
  const columns = [["Layers"], ["Share", "figure"], ["Estimated drop", "figure"]];
  fill(host, chart, html("details", {}, html("summary", {}, `The ${curve.length} trials`), table(columns, rows)));
}
