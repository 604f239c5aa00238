"""Each parameter's state: its one owner, and how state from anywhere else becomes that owner's."""
