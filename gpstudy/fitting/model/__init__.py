"""The regression model: its specification, likelihood and posterior."""
