"""Studies: numerical checks of the claims of KRR theory, over sweeps of problems."""
