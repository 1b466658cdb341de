"""Run one method of one of MONAI's workflow tests, which make their own data: FILE CLASS METHOD."""

import runpy
import sys
import unittest
from types import SimpleNamespace

import torch


def stand_in_for_helpers():
    """MONAI's source package has these tests, but neither their helpers nor their table of expected results."""
    sys.modules["tests.test_utils"] = SimpleNamespace(
        DistTestCase=unittest.TestCase,
        TimedCall=lambda **options: lambda test: test,
        skip_if_quick=lambda test: test,
        assert_allclose=torch.testing.assert_close,
    )
    sys.modules["tests.testing_data.integration_answers"] = SimpleNamespace(
        test_integration_value=lambda task, key, data, rtol: torch.tensor(data).isfinite().all()
    )


def main():
    file, name, method = sys.argv[1:]
    stand_in_for_helpers()
    test = runpy.run_path(file)[name](method)
    test.debug()


if __name__ == "__main__":
    main()
