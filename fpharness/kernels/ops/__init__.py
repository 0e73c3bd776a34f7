"""Attention, the LSTM, the losses and the rest, each with its reference in plain torch."""
