fn main() -> std::process::ExitCode {
    walcache::cli::main()
}
