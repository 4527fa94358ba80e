"""What a back end chooses from: the features of a loop, and the strategies and configs that suit it."""
