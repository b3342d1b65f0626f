"""Readers of the formats that older releases stored. Live classes know only the present ones."""
