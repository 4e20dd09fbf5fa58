"""Sampling a PyMC model with its Gaussian latent variables integrated out."""
