# R's default device: one PNG a page, in a folder that r.py empties into displays.

plots <- new.env()
plots$devices <- 0L

page_settings <- function() {
  list(
    width = getOption("repr.plot.width", 7), height = getOption("repr.plot.height", 7),
    res = getOption("repr.plot.res", 120), pointsize = getOption("repr.plot.pointsize", 12),
    bg = getOption("repr.plot.bg", "white")
  )
}

open_pages <- function(...) {
  plots$devices <- plots$devices + 1L
  plots$settings <- page_settings()
  file <- sprintf("%s/%06d-%%06d.png", pages, plots$devices)
  do.call(grDevices::png, c(list(file, units = "in", type = "cairo"), plots$settings))
}

own_devices <- function() {
  which(vapply(.Devices, function(device) startsWith(c(attr(device, "filepath"), "")[[1L]], pages), TRUE))
}

close_pages <- function() {
  current <- grDevices::dev.cur()
  for (device in own_devices()) grDevices::dev.off(device)
  if (current %in% grDevices::dev.list()) grDevices::dev.set(current)
}

# A new size applies from the next page, so that the open one can still be drawn on.
resize <- function(base) {
  if (!grDevices::dev.cur() %in% own_devices() || identical(plots$settings, page_settings())) return()
  if (base && !graphics::par("page")) return()
  layout <- if (base) graphics::par("mfrow")
  close_pages()
  open_pages()
  if (base) graphics::par(mfrow = layout)
}

follow_plots <- function() {
  if (plots$devices == 0L) return()
  publish("pages", "")
  # More has been drawn on the page than the plot.
  if (length(plots$printed) && grDevices::dev.cur() %in% own_devices() && length(grid::getNames()) > 1L) {
    plots$printed <- list()
  }
}

# A ggplot that is printed and also saved with ggsave() is one picture. To see that, note which plot
# goes to each page and to each file. The hook runs just before the page begins.
note_ggplot <- function() {
  if (!isNamespaceLoaded("ggplot2")) return()
  frames <- seq_len(sys.nframe())
  frame_of <- function(target) {
    number <- Find(function(n) identical(sys.function(n), target), frames)
    if (length(number)) sys.frame(number)
  }
  plot <- frame_of(utils::getS3method("print", "ggplot2::ggplot", optional = TRUE))$x
  if (is.null(plot)) return()
  plot <- list(plot, ggplot2::theme_get())
  file <- frame_of(ggplot2::ggsave)$filename
  own <- grDevices::dev.cur() %in% own_devices()
  if (length(file) && grepl("[.]png$", file, ignore.case = TRUE)) {
    plots$saved[[file.path(normalizePath(dirname(file)), basename(file))]] <- plot
  } else if (own || grDevices::dev.cur() == 1L) {
    begun <- if (own) list.files(pages, sprintf("^%06d-", plots$devices))
    page <- max(0L, as.integer(substr(begun, 8L, 13L))) + 1L
    plots$printed[[sprintf("%06d-%06d.png", plots$devices + !own, page)]] <- plot
  }
}

saved_copy <- function(page) {
  plot <- plots$printed[[page]]
  plots$printed[[page]] <- NULL
  as.character(names(Filter(function(saved) identical(saved, plot), plots$saved)))
}

warm_up_ggplot <- function() {
  # Not on cairo: its threads do not survive a fork, and every plot would hang.
  grDevices::pdf(NULL)
  base <- ggplot2::ggplot(datasets::iris, ggplot2::aes(Sepal.Length, colour = Species))
  for (round in 1:2) {
    print(base + ggplot2::geom_point(ggplot2::aes(y = Sepal.Width)) + ggplot2::labs(title = "warm"))
    print(base + ggplot2::geom_histogram(bins = 5) + ggplot2::theme_minimal())
  }
  grDevices::dev.off()
  ggplot2::set_last_plot(NULL)
}

plots$saved <- plots$printed <- list()
options(device = open_pages)
setHook("plot.new", function() if (plots$devices > 0L) publish("pages", ""))
setHook("before.plot.new", function() resize(base = TRUE))
setHook("before.grid.newpage", function() resize(base = FALSE))
setHook("before.grid.newpage", note_ggplot)
