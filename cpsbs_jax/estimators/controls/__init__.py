"""Control variates, which lower an estimate's variance and add no bias."""
