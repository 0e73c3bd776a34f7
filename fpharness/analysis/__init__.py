"""Statistics and verdicts, from run folders alone. It knows nothing of how a model is trained."""
