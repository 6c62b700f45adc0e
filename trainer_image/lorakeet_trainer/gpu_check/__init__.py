"""`make gpu-check`: checks and times the trainer on this machine's GPU, with random weights and no network."""
