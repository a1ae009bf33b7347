# R's state in a snapshot: a list of items, each a setting or a variable. state.py takes them through the steps.
#
# A value is held in a list of one, and never on its own, so that a promise is not forced.

saving <- new.env()
locale_categories <- c("LC_COLLATE", "LC_CTYPE", "LC_MONETARY", "LC_TIME", "LC_MESSAGES")

item <- function(kind, name, held, is_locked = FALSE) list(kind = kind, name = name, held = held, is_locked = is_locked)

open_connections <- function() lapply(setdiff(getAllConnections(), 0:2), getConnection)

flush_connections <- function() {
  for (connection in open_connections()) try(if (isOpen(connection, "w")) flush(connection), silent = TRUE)
}

variable_names <- function() ls(globalenv())

variable_item <- function(name) {
  home <- globalenv()
  is_locked <- bindingIsLocked(name, home)
  if (bindingIsActive(name, home)) return(item("active", name, list(activeBindingFunction(name, home)), is_locked))
  item("variable", name, unname(.Internal(getVarsFromFrame(name, home, FALSE))), is_locked)
}

search_item <- function(position) {
  place <- search()[[position]]
  home <- as.environment(position)
  is_package <- startsWith(place, "package:") && isNamespaceLoaded(substring(place, 9L))
  if (is_package) item("package", place, list(names(home))) else item("attached", place, list(home))
}

# Without forcing a promise, or running an active binding.
values_in <- function(home) {
  .Internal(getVarsFromFrame(Filter(function(name) !bindingIsActive(name, home), names(home)), home, FALSE))
}

# Those that cells have registered with a package's generics, as S7 does for each of its methods.
method_items <- function() {
  is_users <- function(method) identical(topenv(environment(method)), globalenv())
  unlist(recursive = FALSE, lapply(loadedNamespaces(), function(package) {
    table <- asNamespace(package)[[".__S3MethodsTable__."]]
    methods <- if (is.environment(table)) .Internal(getVarsFromFrame(names(table), table, FALSE))
    methods <- Filter(is_users, methods[vapply(methods, typeof, "") == "closure"])
    lapply(names(methods), function(name) item("method", name, list(package, methods[[name]])))
  }))
}

changed_options <- function() {
  now <- options()
  names <- union(names(now), names(saving$options_at_start))
  is_changed <- function(name) !identical(now[[name]], saving$options_at_start[[name]]) && !is.environment(now[[name]])
  lapply(Filter(is_changed, names), function(name) item("option", name, list(now[[name]])))
}

# In the order in which they are restored. Returns their names.
list_items <- function() {
  places <- rev(which(!search() %in% c(".GlobalEnv", "Autoloads", "package:base", "tools:host")))
  has_theme <- isNamespaceLoaded("ggplot2") && !identical(ggplot2::theme_get(), ggplot2::theme_grey(), ignore.environment = TRUE)
  saving$items <- c(
    list(item("libraries", ".libPaths()", list(.libPaths()))),
    list(item("locale", "the locale", list(vapply(locale_categories, Sys.getlocale, "")))),
    list(item("namespaces", "the loaded namespaces", list(loadedNamespaces()))),
    lapply(places, search_item),
    changed_options(),
    method_items(),
    list(item("palette", "palette()", list(grDevices::palette()))),
    if (has_theme) list(item("theme", "ggplot2's theme", list(ggplot2::theme_get()))),
    lapply(ls(globalenv(), all.names = TRUE), variable_item)
  )
  saving$first_holders <- utils::hashtab("address")
  saving$first_names <- utils::hashtab("address")
  vapply(saving$items, function(one) if (one$kind == "option") sprintf("options(%s)", one$name) else one$name, "")
}

# What else would be expected to last, and does not.
unsaved_things <- function() {
  devices <- setdiff(grDevices::dev.list(), own_devices())
  c(sprintf("the graphics device %d", devices), if (sink.number()) "sink()", character())
}

points_to_null <- function(pointer) format(pointer) == format(.Internal(address(NULL)))

# Those that hold only readr's diagnostics, or stand for a connection that has been closed.
idle_pointers <- function(value) {
  own <- if (inherits(value, "data.frame")) list(attr(value, "problems", exact = TRUE))
  if (inherits(value, "connection")) {
    is_open <- any(vapply(open_connections(), function(open) identical(attr(open, "conn_id"), attr(value, "conn_id")), TRUE))
    own <- if (!is_open) list(attr(value, "conn_id"))
  }
  parts <- c(if (is.list(value) || is.call(value)) as.list(unclass(value)), attributes(value))
  c(own, idle_pointers_among(parts))
}

idle_pointers_among <- function(parts) {
  is_inert <- vapply(parts, typeof, "") %in% c("symbol", "promise", "...", "environment", "externalptr")
  unlist(lapply(parts[!is_inert], idle_pointers), recursive = FALSE)
}

# Whether each leads nowhere, is idle, or is made again by its package once that finds it null.
are_harmless <- function(pointers, held, environments) {
  pointers <- Filter(function(pointer) !format(pointer) %in% c("<pointer: (nil)>", format(methods:::.newExternalptr())), pointers)
  if (!length(pointers)) return(TRUE)
  idle <- idle_pointers_among(c(held, unlist(lapply(environments, values_in), recursive = FALSE)))
  for (home in environments) {
    is_lme4s <- identical(attr(class(get0(".self", home, inherits = FALSE)), "package"), "lme4")
    if (is_lme4s) idle <- c(idle, as.list(home, all.names = TRUE))
  }
  all(vapply(pointers, function(pointer) any(vapply(idle, identical, TRUE, pointer)), TRUE))
}

# Why an item cannot be saved, or else "", and then the earlier items that it must be saved together with.
survey_item <- function(index) {
  one <- saving$items[[index]]
  seen <- utils::hashtab("address")
  environments <- pointers <- list()
  follows_tables_mark <- FALSE
  note <- function(reference) {
    if (!is.null(seen[[reference]])) return(NULL)
    seen[[reference]] <- TRUE
    if (is.environment(reference)) environments[[length(environments) + 1L]] <<- reference
    if (typeof(reference) != "externalptr") return(NULL)
    # A data.table has a pointer to NULL, and within that one a pointer to itself.
    is_tables_mark <- points_to_null(reference)
    if (!is_tables_mark && !follows_tables_mark) pointers[[length(pointers) + 1L]] <<- reference
    follows_tables_mark <<- is_tables_mark
    NULL
  }
  failure <- reason_if_fails(with_file("/dev/null", "wb", function(file) serialize(one$held, file, xdr = FALSE, refhook = note)))
  if (nzchar(failure)) return(failure)
  if (!are_harmless(pointers, one$held, environments)) {
    return("it holds a connection, or a pointer to memory outside R")
  }
  partners <- unlist(lapply(environments, first_holder, saving$first_holders, index))
  # Two names for one vector are saved once. It matters for a data.table, which is changed in place.
  if (one$kind == "variable" && vapply(one$held, typeof, "") %in% c("list", "double", "integer", "character")) {
    first <- first_holder(one$held[[1L]], saving$first_names, index)
    if (first != index) saving$items[[index]] <- item("alias", one$name, list(saving$items[[first]]$name), one$is_locked)
    partners <- c(partners, first)
  }
  c("", unique(partners))
}

first_holder <- function(value, holders, index) {
  if (is.null(holders[[value]])) holders[[value]] <- index
  holders[[value]]
}

with_file <- function(path, mode, work) {
  connection <- file(path, mode, raw = TRUE)
  on.exit(close(connection))
  work(connection)
}

reason_if_fails <- function(work) tryCatch({ work; "" }, error = function(error) paste("Error:", conditionMessage(error)))

# `indexes` is text, with spaces between them.
write_items <- function(indexes, path) {
  chosen <- saving$items[scan(text = indexes, quiet = TRUE)]
  reason_if_fails(with_file(path, "wb", function(file) serialize(chosen, file, xdr = FALSE)))
}

restore_items <- function(path, offset) {
  reason_if_fails({
    connection <- file(path, "rb")
    on.exit(close(connection))
    seek(connection, offset)
    # With a package missing, R would only warn, and put something else in its place.
    items <- withCallingHandlers(unserialize(connection), warning = function(warning) stop(conditionMessage(warning)))
    for (one in items) {
      restorers[[one$kind]](one$name, one$held)
      if (one$is_locked) lockBinding(one$name, globalenv())
    }
  })
}

# Without spare columns, a data.table could not be changed in place.
with_spare_columns <- function(value, seen) {
  if (inherits(value, "data.table")) return(data.table::setalloccol(value))
  if (typeof(value) == "environment" && !nzchar(environmentName(value)) && is.null(seen[[value]])) {
    seen[[value]] <- TRUE
    list2env(Filter(is.list, each_with_spare_columns(values_in(value), seen, only_unlocked_in = value)), value)
  } else if (typeof(value) == "list" && !is.data.frame(value)) {
    kind <- oldClass(value)
    value <- each_with_spare_columns(unclass(value), seen)
    oldClass(value) <- kind
  }
  value
}

each_with_spare_columns <- function(values, seen, only_unlocked_in = NULL) {
  can_hold_one <- vapply(values, typeof, "") %in% c("list", "environment")
  if (!is.null(only_unlocked_in)) {
    values <- values[can_hold_one & !vapply(names(values), bindingIsLocked, TRUE, only_unlocked_in)]
    return(lapply(values, with_spare_columns, seen))
  }
  values[can_hold_one] <- lapply(values[can_hold_one], with_spare_columns, seen)
  values
}

restore_variable <- function(name, held) {
  if (isNamespaceLoaded("data.table")) held <- each_with_spare_columns(held, utils::hashtab("address"))
  list2env(stats::setNames(held, name), globalenv())
}

# The search path is restored from the bottom up. Some packages are on it from the start.
restore_package <- function(name, held) {
  is_in_place <- name %in% search() && match(name, search()) < match(c(saving$last_attached, "Autoloads")[[1L]], search())
  if (name %in% search() && !is_in_place) suppressWarnings(detach(name, character.only = TRUE, force = TRUE))
  if (!is_in_place) attachNamespace(substring(name, 9L))
  home <- as.environment(name)
  if (!is.null(held[[1L]]) && length(setdiff(names(home), held[[1L]]))) { # It was attached with `exclude`.
    suppressWarnings(detach(name, character.only = TRUE, force = TRUE))
    attachNamespace(substring(name, 9L), include.only = intersect(names(home), held[[1L]]))
  }
  saving$last_attached <- name
}

restore_attached <- function(name, held) {
  saved <- held[[1L]]
  home <- (attach)(NULL, name = name)
  for (key in names(saved)) {
    if (bindingIsActive(key, saved)) {
      makeActiveBinding(key, activeBindingFunction(key, saved), home)
    } else {
      value <- saved[[key]]
      if (is.function(value) && identical(environment(value), saved)) environment(value) <- home
      assign(key, value, home)
    }
  }
  saving$last_attached <- name
}

restorers <- list(
  libraries = function(name, held) .libPaths(c(held[[1L]], .libPaths())),
  locale = function(name, held) Map(Sys.setlocale, names(held[[1L]]), held[[1L]]),
  namespaces = function(name, held) lapply(held[[1L]], requireNamespace, quietly = TRUE),
  package = restore_package,
  attached = restore_attached,
  method = function(name, held) assign(name, held[[2L]], asNamespace(held[[1L]])[[".__S3MethodsTable__."]]),
  option = function(name, held) options(stats::setNames(held, name)),
  palette = function(name, held) if (!identical(grDevices::palette(), held[[1L]])) grDevices::palette(held[[1L]]),
  theme = function(name, held) ggplot2::theme_set(held[[1L]]),
  variable = restore_variable,
  alias = function(name, held) assign(name, globalenv()[[held[[1L]]]], globalenv()),
  active = function(name, held) makeActiveBinding(name, held[[1L]], globalenv())
)

# S4's classes and methods are variables, which R has to be told of.
finish_restoring <- function() {
  if (!any(startsWith(names(globalenv()), ".__"))) return("")
  variables <- values_in(globalenv())
  primitives <- variables[vapply(variables, typeof, "") %in% c("builtin", "special")]
  on.exit(list2env(primitives, globalenv())) # R would put its generic in the place of such a variable.
  reason_if_fails(methods::cacheMetaData(globalenv()))
}
