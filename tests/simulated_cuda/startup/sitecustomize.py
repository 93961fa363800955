"""Install the simulated device as soon as this process has imported torch, if it ever does."""

import importlib.util
import sys
from pathlib import Path


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        specification = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # the caller may only be asking whether torch exists
        execute = specification.loader.exec_module

        def execute_and_install(module):
            execute(module)
            sys.path.append(str(Path(__file__).parents[2]))
            importlib.import_module("simulated_cuda").install()

        specification.loader.exec_module = execute_and_install
        return specification


sys.meta_path.insert(0, AfterTorch())
