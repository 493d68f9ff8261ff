"""The callbacks on public Lightning libraries, with no arguments, against oracles that use no callback."""
