"""The interface of a claim, and the experiments that several claims share."""
