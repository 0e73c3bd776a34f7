"""The operators of our own models, such as attention, the LSTM and the losses, each with a plain torch reference."""
