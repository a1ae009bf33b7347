# What the kernel changes in R and its packages, each with its reason.

rebind <- function(name, value, home) {
  unlockBinding(name, home)
  assign(name, value, home)
  lockBinding(name, home)
}

# base: R's prompt sets this, and the kernel stands in for the prompt.
set_last_value <- function(value) rebind(".Last.value", value, baseenv())

# base: preloaded.R has to hear of each namespace that is loaded, and R has no hook for that.
replace_load_namespace <- function(replacement) rebind("loadNamespace", replacement, baseenv())

# utils: its own View() needs a screen.
for (home in list(asNamespace("utils"), as.environment("package:utils"))) rebind("View", view, home)

# htmlwidgets: outside an interactive session, printing a widget does nothing.
setHook(packageEvent("htmlwidgets", "onLoad"), function(...) registerS3method("print", "htmlwidget", print_widget))
