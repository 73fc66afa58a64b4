"""Block drafters (DFlash and its heirs): one pass guesses a whole block of tokens."""
