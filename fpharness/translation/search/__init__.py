"""Translates and scores with a trained model: beam search, sampling, ensembles, likelihoods, BLEU and chrF."""
