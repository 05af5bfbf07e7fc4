"""Backdoor attacks. The product imports none of this."""
