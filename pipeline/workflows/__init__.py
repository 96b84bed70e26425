"""What the commands do beyond one `Experiment`: several experiments, model files, and ready-made runs."""
