"""The trainer, and the loading and mining of training examples."""
