"""The intermediate representations: `graph`, then `stages`, then `loops`, over `index` and `scalar` expressions."""
