"""The drafter engine: from the tokens and features of a request to a tree of guesses."""
