"""Each section measures one thing and yields it as Markdown."""
