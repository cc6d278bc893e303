"""Counts what a decode step asks of Metal, in mlxmoe and in mlx-lm. It needs no Mac, and says nothing of a Mac's speed.

Run `python -m benchmarks.metal_counts` in the project's root. The models have real ones' layers, experts and
vocabulary, but are narrow. Both engines take their Metal branches, with a stand-in for each kernel. For each step:

  dispatches    kernels launched. Views are free, a concatenation copies each input, and a long sort takes many.
  chain         the longest run of dispatches that each need the last, added up over the step's submissions.
  waits         times that the host blocks with nothing queued behind what it waits for, so that the GPU falls idle.
  submissions   graphs handed to the GPU.
  weight_bytes  packed weights that products read, without their scales. An expert counts once for each row.
  host_ms       the thread's CPU time in Python and in building graphs. Encoding them for Metal is not included.
  stalled_ms    the part of host_ms between a wait and the next submission.
"""
