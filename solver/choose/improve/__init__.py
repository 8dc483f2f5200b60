"""The third stage: labels that fit, guided by the messages and prices of the bound."""
