"""The method: noise schedules, the forward process, the loss, solvers and samplers.

It imports no other part of DiDiCM, and knows nothing of configs, runs or the terminal.
"""
