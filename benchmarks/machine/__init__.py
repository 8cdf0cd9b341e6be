"""Tests and times flaxmodels on a GPU or TPU machine, which may be offline and lent for minutes.

This package imports only the standard library, since it runs before anything is installed. Its
`wheels` module, which runs on a machine with a network, also needs `packaging`.
"""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
WHEELS = CHECKOUT / "wheels"
