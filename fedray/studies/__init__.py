"""Many runs at once: comparisons and Optuna studies."""
