"""Small models that guess a decoder's next tokens from its last hidden state."""
