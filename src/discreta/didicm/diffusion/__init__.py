"""The method: noise schedules, the forward process, the loss, solvers and samplers."""
