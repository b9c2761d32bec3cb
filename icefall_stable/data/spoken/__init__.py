"""Numbers, symbols and abbreviations as they are spoken. Each language has `spell_out(text)` and a table `WORDS`."""
