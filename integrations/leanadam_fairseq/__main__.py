from leanadam_fairseq import command

# Spawned workers import the main module first, which is how they get the hook, but never a package's `__main__`.
__spec__ = command.__spec__

command.main()
