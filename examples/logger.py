"""Log a run to a CSV file, and stop it once the validation loss no longer falls.

For wandb or MLflow, make the three methods call `init`, `log` and `finish`, or their equals.
"""

import csv
import sys

from discreta import Callback, EarlyStopping, didicm


class CsvLogger(Callback):
    def on_start(self, run, config, history):
        self.path = run / "log.csv"
        self.path.write_text("step,name,value\n")
        for row in history:  # the rows from before a resume
            self.on_log(row)

    def on_log(self, row):
        step = row.pop("step")
        with self.path.open("a", newline="") as file:
            csv.writer(file).writerows((step, name, value) for name, value in row.items())

    def on_end(self, run, metrics):
        print(f"top-1 {metrics['top1']:.1%} at step {metrics['step']}; the log is {self.path}")


if __name__ == "__main__":
    config = didicm.Config(output_dir="runs/logger", train={"eval_every": 50})
    callbacks = [CsvLogger(), EarlyStopping("val_nll", patience=3)]
    didicm.train(config, overrides=sys.argv[1:], callbacks=callbacks)
