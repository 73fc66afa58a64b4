"""Drafters that guess one token a pass: small models, EAGLE-3 and MTP heads."""
