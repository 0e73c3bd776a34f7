"""How few bits each layer of any model needs, from its loss and its batches."""
