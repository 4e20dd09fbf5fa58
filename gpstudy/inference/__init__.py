"""A PyMC model as a latent Gaussian model, read from its graph without sampling."""
