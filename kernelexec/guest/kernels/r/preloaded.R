# Keeps a template's namespaces out of a cell's sight until the cell loads them.
#
# A script starts with none of them, nor with their S3 methods and options. So the template records what
# loading each one added, and takes it all away. loadNamespace() then puts back what it would have added.

preloaded <- new.env()
preloaded$records <- list() # For each namespace: itself, those that it loaded, its methods and its options.
preloaded$hidden <- character()

method_table <- function(namespace) asNamespace(namespace)[[".__S3MethodsTable__."]]

# Runs `work`, and notes which namespace was being loaded as each thing appeared.
record_loading <- function(work) {
  original <- loadNamespace
  visible <- loadedNamespaces()
  tables <- lapply(stats::setNames(nm = visible), method_table)
  known_methods <- lapply(tables, names)
  known_options <- names(options())
  records <- list()
  loading <- "the template"

  note_additions <- function() {
    owner <- loading[[1L]]
    for (table in visible) {
      added <- mget(setdiff(names(tables[[table]]), known_methods[[table]]), tables[[table]])
      known_methods[[table]] <<- c(known_methods[[table]], names(added))
      if (length(added)) records[[owner]]$methods[[table]] <<- c(records[[owner]]$methods[[table]], added)
    }
    added <- options()[setdiff(names(options()), known_options)]
    known_options <<- c(known_options, names(added))
    records[[owner]]$options <<- c(records[[owner]]$options, added)
  }

  replace_load_namespace(function(package, ...) {
    name <- as.character(package)[[1L]]
    records[[loading[[1L]]]]$loads <<- union(records[[loading[[1L]]]]$loads, name)
    if (isNamespaceLoaded(name)) return(original(package, ...))
    note_additions()
    loading <<- c(name, loading)
    on.exit({
      note_additions()
      loading <<- loading[-1L]
    })
    original(package, ...)
  })
  on.exit(replace_load_namespace(original))
  work()

  lapply(stats::setNames(nm = setdiff(loadedNamespaces(), visible)), function(name) {
    record <- records[[name]]
    record$namespace <- asNamespace(name)
    record$loads <- union(record$loads, names(getNamespaceImports(name)))
    record
  })
}

hide_namespaces <- function(which = setdiff(names(preloaded$records), preloaded$hidden), keep = character()) {
  for (name in which) {
    record <- preloaded$records[[name]]
    for (table in names(record$methods)) rm(list = names(record$methods[[table]]), envir = method_table(table))
    options(lapply(record$options[!names(record$options) %in% keep], function(value) NULL))
    .Internal(unregisterNamespace(name))
  }
  preloaded$hidden <- union(preloaded$hidden, which)
}

# For the kernel's own use of repr. It brings pillar, whose methods would change how the cell's tibbles print.
unseen <- function(work) {
  if (!length(preloaded$records) && !isNamespaceLoaded("repr")) preload_hidden(function() loadNamespace("repr"))
  hidden <- preloaded$hidden
  own_options <- names(.Options)
  on.exit(hide_namespaces(setdiff(hidden, preloaded$hidden), keep = own_options))
  reveal_namespace("repr", with_its_loads = FALSE) # Most values need none of them, and they come when asked for.
  work
}

reveal_namespace <- function(package, with_its_loads = TRUE) {
  name <- as.character(package)[1L]
  if (!name %in% preloaded$hidden) return()
  preloaded$hidden <- preloaded$hidden[preloaded$hidden != name]
  record <- preloaded$records[[name]]
  if (with_its_loads) for (other in record$loads) reveal_namespace(other)
  .Internal(registerNamespace(name, record$namespace))
  for (table in names(record$methods)) list2env(record$methods[[table]], method_table(table))
  unset <- !names(record$options) %in% names(.Options)
  if (any(unset)) options(record$options[unset])
}

preload_hidden <- function(work) {
  preloaded$records <- record_loading(work)
  hide_namespaces()
  # A wrapper would add a frame, and change the call in an error. So the step goes before its own bytecode.
  revealing <- loadNamespace
  body(revealing) <- call("{", call_of(reveal_namespace, quote(package)), .Internal(bodyCode(loadNamespace)))
  replace_load_namespace(revealing)
}
