"""What `import subspan` offers of the studies: `ask`, `wrap`, `load` and their result."""
