// printf is built into NVRTC.
