"""Making anyone's torch code compute in a mode: the scope, its rules, and the half copies of the weights."""
