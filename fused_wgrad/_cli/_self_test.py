"""`python -m fused_wgrad check`: every kernel against fp64, as a table for a bug report."""

import warnings

import torch

from ._cases import Case, cases

# The largest error allowed, as a share of the largest value. A 16-bit result is rounded once.
LIMITS = {torch.float32: 5e-5, torch.bfloat16: 2**-8 + 5e-5, torch.float16: 2**-11 + 5e-5}


def _verdict(case: Case, device: str) -> tuple[bool, str]:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            errors = [
                (
                    float((given.cpu().double() - exact).abs().max() / exact.abs().max()),
                    LIMITS[given.dtype],
                )
                for given, exact in case(device)
            ]
    except Exception as error:  # a report is most useful when it has every row
        return False, f"{type(error).__name__}: {error}"
    failures = [(error, limit) for error, limit in errors if not error <= limit]
    worst = max(failures or errors, key=lambda pair: pair[0] / pair[1])
    notes = "".join(f"  ({note})" for note in {str(warning.message) for warning in caught})
    return not failures, "error {:.1e}, limit {:.1e}".format(*worst) + notes


def run(device: str) -> bool:
    """Prints a row for each check, and returns whether all passed."""
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")
    verdicts = []
    for name, case in cases(device):
        print(f"{name:<26}", end="", flush=True)  # first, in case the driver ends the process
        passed, detail = _verdict(case, device)
        print(f"{'pass' if passed else 'FAIL'}  {detail}", flush=True)
        verdicts.append(passed)
    print(f"\n{sum(verdicts)} of {len(verdicts)} passed")
    return all(verdicts)
