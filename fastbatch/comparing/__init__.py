"""`compare`: timing each strategy on a trainer, and measuring how far its update is from the stock one."""
