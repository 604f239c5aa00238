"""What `leanadam run` is made of: a launcher, and the patches that it has each Python process apply.

Every Python process under the command imports this package as it starts, so this file imports nothing.
"""

__all__: list[str] = []
