"""Whether one arm is no worse than another: the intervals, the verdicts, and the words for them."""
