"""`report`: the padding that each strategy would leave, from lengths alone."""
