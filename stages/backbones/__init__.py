"""The networks that compute features: their specifications, weights and implementations."""
