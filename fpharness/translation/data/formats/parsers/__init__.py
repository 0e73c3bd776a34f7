"""One module for each kind of file, from its bytes to numbered records. None of them chooses the columns."""
