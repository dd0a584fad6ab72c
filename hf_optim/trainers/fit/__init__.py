"""Whether a run fits its devices and its disk, estimated before any long work.

`shapes` sizes a model, `memory` and `disk` do the arithmetic, `plan` lists what a run will do, and `verdict`
compares that with the machine.

A run stops only if it exceeds the device's total with the shortest rows that it must meet, and with 70% of its
activations and buffers. A source or judge with a `device_map`, a model whose work is cached or served, a finished
stage, and a model that cannot be built empty never stop it.
"""
