"""The model files of OpenVINO, LiteRT and ncnn, read without running any of those runtimes' native code."""
