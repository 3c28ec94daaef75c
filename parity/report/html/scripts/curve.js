// A repair's trials: the drop against the time or, where they were not timed, the share of the work in the low precision.

function drawCurve(host, { curve, share, max_drop: goal, float_latency_ms: float }) {
  const timed = curve.every((trial) => trial.latency_ms);
  const along = (trial) => (timed ? trial.latency_ms : trial.share);
  const [places, drops] = [[...curve.map(along), ...(timed && float ? [float] : [])], curve.map((trial) => trial.drop)];
  const margin = (largest(places) - smallest(places)) / 20 || 0.01;
  const x = linear(timed ? 0 : smallest(places) - margin, largest(places) + margin, timed ? (ms) => `${number(ms)} ms` : percent);
  const y = linear(Math.min(0, ...drops), 1.15 * Math.max(goal, ...drops));
  const chosen = curve.find((trial) => trial.chosen) ?? curve.find((trial) => trial.share === share);
  const chart = plot({ title: `Estimated drop by ${timed ? "time" : "share"}`, height: 220, x, y }, (frame) => {
    const point = (trial) => [frame.x(along(trial)), frame.y(trial.drop)];
    return [
      across(frame, frame.y(goal), "limit"),
      tagAt(frame, frame.left, frame.y(goal) - 6, `goal ${goal}`, ""),
      timed && float && [upright(frame, frame.x(float), "limit"), tagAt(frame, frame.x(float), frame.bottom - 6, "float", "")],
      !timed && line(curve.map(point)), dots(curve.map(point), 6),
      chosen && [dots([point(chosen)], 12), tagAt(frame, point(chosen)[0], point(chosen)[1] - 12, `chosen: ${chosen.label}`, "strong")],
    ];
  });
  const rows = curve.map((trial) => [trial.label, percent(trial.share), trial.drop.toFixed(4), ...(timed ? [number(along(trial))] : [])]);
  const columns = [["Layers"], ["Share", "figure"], ["Estimated drop", "figure"], ...(timed ? [["ms", "figure"]] : [])];
  fill(host, chart, html("details", {}, html("summary", {}, `The ${curve.length} trials`), table(columns, rows)));
}
