"""Whether a run fits its devices and its disk, estimated before any long work.

`shapes` sizes a model, `memory` and `disk` do the arithmetic, `plan` lists what a run will do, and `verdict`
compares that with the machine.
"""
