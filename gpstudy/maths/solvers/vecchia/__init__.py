"""The Vecchia approximation: each row is conditioned on its nearest predecessors in a random order.

Importing any module of this package loads Numba.
"""
